"""Writes what a reply must look like as an llguidance grammar."""
