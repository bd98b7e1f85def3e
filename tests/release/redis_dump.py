"""A database as JSON. An RDB file would open only in the Redis version that wrote it, or a later one."""


def dump(redis):
    readers = {
        "string": redis.get,
        "hash": redis.hgetall,
        "set": lambda key: sorted(redis.smembers(key)),
        "zset": lambda key: dict(redis.zrange(key, 0, -1, withscores=True)),
        "stream": lambda key: dict(redis.xrange(key)),
    }
    keys = {}
    for key in sorted(redis.scan_iter()):
        kind = redis.type(key)
        keys[key] = {"type": kind, "pttl": redis.pttl(key), "value": readers[kind](key)}
    return keys


def restore(redis, keys):
    for key, stored in keys.items():
        match stored["type"], stored["value"]:
            case "string", text:
                redis.set(key, text)
            case "hash", fields:
                redis.hset(key, mapping=fields)
            case "set", members:
                redis.sadd(key, *members)
            case "zset", scores:
                redis.zadd(key, scores)
            case "stream", entries:
                for entry_id, fields in entries.items():
                    redis.xadd(key, fields, entry_id)
        if stored["pttl"] > 0:
            redis.pexpire(key, stored["pttl"])
