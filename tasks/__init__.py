"""The built-in tasks, one file per task or group of related tasks."""
