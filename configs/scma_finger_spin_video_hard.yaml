# Pass --model.pretrained RUN_DIR, a run of dreamer_finger_spin.
module: SCMA
data:
  task: finger_spin
  action_repeat: 2
  distractors: [video_hard]
