# Adds a refiner to a finished camvid/spnet18 run, and trains only the new layers.
extends: camvid/spnet18
model:
  init_from: runs/camvid/spnet18
  refiner:
    stride: 2
train:
  steps: 240
  average_decay: null
  penalty_rate: 2500
  warmup_steps: 10
  stages:
    triple: {share: 1}
    context: {share: 2}
eval:
  flip: false
