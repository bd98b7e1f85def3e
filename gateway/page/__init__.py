"""The page at /: plain files, with no build step."""
