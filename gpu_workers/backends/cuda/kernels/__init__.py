"""The Triton kernels. Each reads its count of rows from the device, so a padded step skips its padding."""
