"""Names that the operator, its pods and the command line must agree on."""

from kuberl.spec.cluster import POD_ROOT

JOB_LABEL = "kuberl.dev/job"
ROLE_LABEL = "kuberl.dev/role"
INDEX_LABEL = "kuberl.dev/index"

GRPC_PORT = 7700
AGENT_PORT = 7701
HTTP_PORT = 7800  # a trainer pod's further ranks take those after it

CODE_FOLDER = f"{POD_ROOT}/code"
# A ConfigMap's keys cannot name folders, so `kuberl submit` packs its files under this one.
ARCHIVE = "kuberl-files.tar.gz"
