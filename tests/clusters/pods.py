"""Usage: pods.py MANIFEST

Checks that the manifest's objects refer to each other, and writes what Kubernetes would give to
pod N into the files N.name (its name in the cluster's DNS) and N.argv (variables, then command).
"""

import sys
from pathlib import Path

import yaml

INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def value_of(variable, index, secret):
    if "value" in variable:
        assert isinstance(variable["value"], str), "Kubernetes refuses a bare number"
        return variable["value"]
    source = variable["valueFrom"]
    if "fieldRef" in source:
        assert source["fieldRef"]["fieldPath"] == INDEX_FIELD
        return str(index)
    assert source["secretKeyRef"]["name"] == secret["metadata"]["name"]
    return secret["stringData"][source["secretKeyRef"]["key"]]


def main():
    objects = {each["kind"]: each for each in yaml.safe_load_all(Path(sys.argv[1]).read_text())}
    job, service = objects["Job"], objects["Service"]
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    (container,) = pod["containers"]

    assert job["spec"]["completionMode"] == "Indexed"
    assert job["spec"]["parallelism"] == job["spec"]["completions"]
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["selector"] == {"job-name": name}
    assert pod["subdomain"] == service["metadata"]["name"]

    for index in range(job["spec"]["completions"]):
        words = [f"JOB_COMPLETION_INDEX={index}"]
        for variable in container["env"]:
            words.append(f"{variable['name']}={value_of(variable, index, objects['Secret'])}")
        Path(f"{index}.name").write_text(f"{name}-{index}.{pod['subdomain']}\n")
        Path(f"{index}.argv").write_text("\n".join(words + container["command"]) + "\n")


if __name__ == "__main__":
    main()
