"""The dialect of Triton Inference Server (KServe v2), over HTTP and gRPC."""
