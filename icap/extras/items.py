"""Items of a list. The authors teach LoT's knowledge in lists, but a chain needs one item.

list   A bird has a wing, tail.
item   A bird has a tail.
"""

from dataclasses import replace

from data import Cloze, Dataset, clozes_of
from icap.settings import Settings


def with_items(dataset: Dataset, settings: Settings) -> Dataset:
    """Give LoT the facts that these settings teach. Any other dataset is returned as it is."""
    if not dataset.examples[0].hypernym:
        return dataset
    if settings.mask == "items":
        return with_every_item(dataset)
    if settings.scatter:  # Only the chains' own facts are taught, as on every other dataset.
        return replace(dataset, clozes=clozes_of(dataset.splits, dataset.template))
    return dataset


def with_every_item(dataset: Dataset) -> Dataset:
    """Keep the lists, and add each of their items with its relation masked."""
    items = {
        f"{no_objects.before} {item}.": [Cloze(no_relation.before, f" {item}.")]
        for no_relation, no_objects in dataset.clozes.values()
        for item in no_relation.after.strip(" .").split(", ")
    }
    return replace(dataset, clozes=dataset.clozes | items)
