include: large
module: AD3
data:
  task: jaco_reach_top_left
  distractors: [shifted_agent]
  num_envs: 20
