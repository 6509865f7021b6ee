"""Chooses the kind of card that a cluster judges on, and says how much of a node its judges take."""

from harness.errors import UsageError
from harness.schedule.local import judges_per_card
from harness.system.cards import Card
from harness.system.notices import say_once

Offer = tuple[Card, dict[str, str]]  # a card of a node, with the versions of its software


def choose(offers: dict[str, list[Offer]], nodes: dict[str, dict[str, float]], device: str) -> Offer:
    """The model of card, with its software, that the cluster has most of. Mixed results could not be ranked."""
    for wanted in ("cuda", "cpu") if device == "auto" else (device,):
        kinds: dict[str, list[Offer]] = {}
        for name, offered in offers.items():
            cards = [offer for offer in offered if offer[0].device == wanted]
            for card, versions in cards[: judges_on_node(cards[0][0], nodes[name])] if cards else ():
                kinds.setdefault(f"{card.name} {sorted(versions.items())}", []).append((card, versions))
        if kinds and (device, wanted) == ("auto", "cpu"):
            why = "Ray knows of no GPU in the cluster"
            if any(resources.get("GPU") for resources in nodes.values()):
                why = "torch can use none of the cluster's GPUs. Run the doctor command on a node that has one"
            say_once(f"Running on the CPU, because {why}.")
        if kinds:
            return kinds[max(kinds, key=lambda kind: (len(kinds[kind]), kind))][0]
    if device == "cuda":
        raise UsageError(
            "--device cuda needs a node with an NVIDIA GPU that Ray knows of and a CUDA build of torch, and the "
            "cluster has none. Check `ray status`, or use --device cpu."
        )
    raise UsageError("No node of the cluster offers a CPU. Add one with `ray start --address`.")


def judges_on_node(card: Card, resources: dict[str, float]) -> int:
    """How many judges of this kind of card a node has room for."""
    return int(resources.get("GPU", 0)) if card.device == "cuda" else int(resources.get("CPU", 0) >= 1)


def slots_and_cpus(card: Card, resources: dict[str, float]) -> tuple[int, int]:
    """The slots of each judge on a node, and the CPUs that it reserves."""
    cpus, cards = int(resources.get("CPU", 0)), max(1, judges_on_node(card, resources))
    slots = judges_per_card(cpus, cards, card.memory_bytes)
    return slots, min(slots, cpus // cards)
