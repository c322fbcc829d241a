"""What the command line, the pods and the operator share about Kubernetes."""
