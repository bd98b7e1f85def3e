"""`tokenline bench`: fixed workloads against any OpenAI-compatible server."""
