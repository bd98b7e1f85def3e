"""Routes for operators: health, status and metrics."""
