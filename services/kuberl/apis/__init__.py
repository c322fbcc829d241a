"""The APIs that agents speak. Each is a translation to and from one request and one reply, with no I/O."""
