"""Request state in Redis. docs/redis.md gives the stored format."""
