"""Tokenline's own CPU kernels. The C++ source is in native/."""
