module: AD3
data:
  task: finger_spin
  action_repeat: 2
  distractors: [shifted_agent]
