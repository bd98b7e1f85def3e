"""What every stage's process is built on: settings, logs, sockets and the model's files."""
