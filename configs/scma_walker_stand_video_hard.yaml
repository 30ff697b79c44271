# Pass --model.pretrained RUN_DIR, a run of dreamer_walker_stand.
module: SCMA
data:
  task: walker_stand
  action_repeat: 4
  distractors: [video_hard]
