# For 32 to 256 chips. The rate grows with the square root of the batch, after a warm-up.
# This recipe is ours, and its accuracy has not been measured.
extends: ade20k/spnet101
train:
  batch_size: 256
  learning_rate: 0.016
  warmup_steps: 500
  batch_norm: 16
  checkpoint_every: 500
  eval_every: 2000
