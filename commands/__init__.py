"""What `python train.py` and `python evaluate.py` do: the lesson's calls, with a run folder."""
