"""What makes a run's scores mean less than they seem to. It stands wherever they are shown."""

from icap.checkpoints import losses_in
from icap.corpora.flaws import flaws
from icap.runs.folder import Run


def cautions(run: Run) -> list[str]:
    learnt_on = run.questions()[: -len(run.gold)]
    return [*_divergences(run), *flaws("test", run.gold, learnt_on)]


def _divergences(run: Run) -> list[str]:
    """Name each training whose loss rose far above the one that it began with."""
    log = run.log
    sentences = []
    for name in run.trained:
        # An older format lacks the start, so its first entry stands in.
        losses = [*losses_in(log, name, "start").values(), *losses_in(log, name).values()]
        # The first loss is that of a single batch, so the bound leaves room for its noise.
        high = [loss for loss in losses if loss > 1.5 * losses[0] + 2]
        # Only the valid loss shows the last update. Overfitting raises it too, but not this far.
        valid = losses_in(log, name, "valid_loss").values()
        high += [loss for loss in valid if not loss < losses[0] + 20]
        if high:
            rise = f"its loss rose from {losses[0]:.3g} to {max(high):.3g}"
            sentences.append(f"The training of {name} diverged: {rise}. Lower its learning rate.")
    return sentences
