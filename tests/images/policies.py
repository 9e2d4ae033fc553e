"""Kubernetes' NetworkPolicies as nftables rules, for TCP among the pods of one namespace."""


def selects(selector, labels):
    for each in selector.get("matchExpressions", []):
        assert each["operator"] == "In"
        if labels.get(each["key"]) not in each["values"]:
            return False
    return selector.get("matchLabels", {}).items() <= labels.items()


def _is_peer(peer, pod, namespace_labels):
    assert "ipBlock" not in peer
    return selects(peer.get("namespaceSelector", {}), namespace_labels) and selects(
        peer.get("podSelector", {}), pod.labels
    )


def _ports(rule, pod):
    """A named port is looked up in the pod that is called."""
    named = {port["name"]: port["containerPort"] for port in pod.container.get("ports", [])}
    ports = [each.get("port", "1-65535") for each in rule.get("ports") or [{}]]
    return [named.get(port, port) for port in ports if port in named or str(port)[0].isdigit()]


def rules(direction, policies, pods, namespace_labels):
    """A pod that no policy of this direction selects is open. Any other has only what some rule allows."""
    yield "ct state established,related accept"
    inward = direction == "Ingress"
    for pod in pods:
        own = [
            each for each in policies if direction in each["policyTypes"] and selects(each["podSelector"], pod.labels)
        ]
        for rule in (rule for policy in own for rule in policy.get(direction.lower(), [])):
            peers = rule.get("from" if inward else "to") or [{}]
            for other in pods:
                caller, called = (other, pod) if inward else (pod, other)
                if any(_is_peer(peer, other, namespace_labels) for peer in peers):
                    for port in _ports(rule, called):
                        yield f"ip saddr {caller.address} ip daddr {called.address} tcp dport {port} accept"
        if own:
            yield f"ip {'daddr' if inward else 'saddr'} {pod.address} jump refuse"
