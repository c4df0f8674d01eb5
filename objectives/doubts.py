"""What a user is told of the labels on which noisy scores leave the shared model in doubt."""

from collections.abc import Iterator, Mapping

from fedpareto.core.errors import listing

_SENTENCES = {
    "unproven": (
        "No test shows that the shared model is better than a constant for {}. That takes more "
        "test rows or a larger ε. Judge it on other rows, with `fedpareto evaluate`."
    ),
    "no better than a constant": (
        "The shared model is no better than a constant for {}. Do not use those predictions."
    ),
    "replaced by a constant": (
        "The shared model is no better than a constant for {}, so it now gives every row the same "
        "answer. The run's scores are from before that."
    ),
}


def doubts_in_words(doubts: Mapping[str, str]) -> Iterator[str]:
    for doubt, sentence in _SENTENCES.items():
        labels = [label for label, own in doubts.items() if own == doubt]
        if labels:
            yield sentence.format(listing(labels, 50))
