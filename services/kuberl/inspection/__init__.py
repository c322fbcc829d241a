"""Reading a run for people: how it stands, what its episodes say, and its report."""
