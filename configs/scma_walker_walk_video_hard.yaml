# Pass --model.pretrained RUN_DIR, a run of dreamer_walker_walk.
module: SCMA
data:
  task: walker_walk
  action_repeat: 4
  distractors: [video_hard]
