# Pass --model.pretrained RUN_DIR, a run of dreamer_finger_spin.
module: SCMA
data:
  task: finger_spin
  distractors: [moving_view]
