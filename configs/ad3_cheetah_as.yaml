module: AD3
data:
  task: cheetah_run
  action_repeat: 4
  distractors: [shifted_agent]
