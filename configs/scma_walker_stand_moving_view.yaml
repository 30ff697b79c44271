# Pass --model.pretrained RUN_DIR, a run of dreamer_walker_stand.
module: SCMA
data:
  task: walker_stand
  distractors: [moving_view]
