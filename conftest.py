import os

# No test uses a GPU, so that all machines run the same tests. This is set before any import, because
# Triton reads its variable once, and importing Transformers can import Triton.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
