"""Planning a job's memory: what each role needs, and the settings that make it fit its GPU."""
