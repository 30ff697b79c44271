# Pass --model.pretrained RUN_DIR, a run of dreamer_cartpole_swingup.
module: SCMA
data:
  task: cartpole_swingup
  distractors: [moving_view]
