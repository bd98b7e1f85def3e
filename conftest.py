import os

# The tests are the same on every machine. Triton reads this as it is imported, which Transformers can cause.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
