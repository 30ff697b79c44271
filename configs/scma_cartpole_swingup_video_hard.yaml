# Pass --model.pretrained RUN_DIR, a run of dreamer_cartpole_swingup.
module: SCMA
data:
  task: cartpole_swingup
  action_repeat: 8
  distractors: [video_hard]
