from tests.cluster import kube

OPERATOR = f"system:serviceaccount:{kube.SYSTEM}:kuberl-operator"


def may(verb, resource, namespace, who=OPERATOR):
    group = "kuberl.dev" if resource == "rljobs" else ""
    asked = {
        "user": who,
        "resourceAttributes": {"verb": verb, "group": group, "resource": resource, "namespace": namespace},
    }
    review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": asked}
    return kube.kubectl("create", "-f-", "-o=jsonpath={.status.allowed}", stdin=review) == "true"


def test_a_misspelt_value_is_refused(disk):
    assert "resyncSecond" in kube.install("operator.resyncSecond=1", fails=True)


def test_rights(space):
    assert may("create", "pods", space.name) and not may("list", "secrets", space.name)
    assert not may("delete", "persistentvolumeclaims", space.name) and not may("update", "rljobs", space.name)
    space.kubectl("create", "rolebinding", "editor", "--clusterrole=edit", "--user=editor")
    assert may("create", "rljobs", space.name, "editor") and may("list", "rljobs", space.name, "editor")


def test_jobs_survive_an_uninstall_and_a_release_keeps_to_its_namespaces(space):
    other = kube.Space()
    try:
        kube.run("helm", "uninstall", "kuberl", "-n", kube.SYSTEM, "--wait")
        for each in (other, space):
            each.apply(suspend=True)
        kube.install(f"namespaces={{{space.name}}}")
        space.wait(phase="Suspended")
        space.claim()
        space.apply_parked()
        kube.until(lambda: len(space.pods()) == 5)
        assert other.status() == {} and not may("get", "secrets", other.name)
    finally:
        kube.install()
        other.close()
