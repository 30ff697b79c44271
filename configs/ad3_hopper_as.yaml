module: AD3
data:
  task: hopper_hop
  action_repeat: 4
  distractors: [shifted_agent]
