module: AD3
data:
  task: walker_run
  action_repeat: 4
  distractors: [shifted_agent]
