"""KubeRL. Python modules are internal: the public surface is the manifest, the command line and the protos."""

__version__ = "0.2.0"
