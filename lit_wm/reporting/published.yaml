# Each table has one column for each shipped config, and a row of [mean, standard deviation] for each method.
# A row or a cell is empty where the paper gives no number.
# `protocol` has the paper's budget in simulator steps, and its numbers of seeds and of evaluation episodes.
ad3:  # AD3, Table 2
  protocol: &ad3 {steps: 1_000_000, seeds: 4, episodes: 10}
  configs: [ad3_cheetah_nbv, ad3_cheetah_as, ad3_walker_nbv, ad3_walker_as, ad3_finger_nbv, ad3_finger_as, ad3_hopper_nbv, ad3_hopper_as]
  rows:
    AD3: [[658, 104], [653, 130], [308, 37], [435, 85], [491, 189], [515, 228], [57, 20], [99, 31]]
    TIA: [[432, 172], [474, 251], [293, 129], [264, 42], [123, 201], [352, 264], [50, 48], [51, 53]]
    Dreamer: [[151, 78], [540, 109], [205, 35], [330, 51], [191, 122], [448, 44], [0, 0], [92, 54]]
    Denoised MDP: [[215, 191], [521, 128], [117, 81], [157, 41], [331, 146], [480, 46], [13, 15], [53, 26]]
    DBC: [[45, 55], [96, 46], [50, 27], [63, 13], [1, 1], [5, 9], [0, 0], [0, 0]]
ad3_ablations:  # AD3, Table 1
  protocol: *ad3
  configs: [ad3_cheetah_nbv, ad3_walker_as, ad3_finger_nbv, ad3_hopper_as]
  rows:
    AD3: [[658, 104], [435, 85], [491, 189], [99, 31]]
    AD3 with VQ: [[276, 176], [245, 159], [381, 81], [3, 4]]
    AD3 without agent action: [[559, 135], [240, 122], [418, 67], [59, 45]]
    AD3 without cycle loss: [[370, 217], [240, 141], [408, 76], [62, 66]]
    AD3 without difference loss: [[442, 190], [293, 154], [549, 273], [36, 51]]
    AD3 without image loss: [[624, 164], [422, 86], [273, 193], [16, 23]]
ad3_other_worlds:  # AD3, Table 3
  protocol: {seeds: 4, episodes: 10}
  configs: [ad3_car_racing_nbv, ad3_jaco_nbv, ad3_jaco_as]
  rows:
    AD3: [[505, 174], [10, 25], [58, 72]]
    TIA: [[304, 177], [3, 9], [35, 51]]
    Dreamer: [[251, 129], [3, 8], [7, 20]]
ad3_both_distractors:  # AD3, Table 4, at a million steps
  protocol: {steps: 1_000_000}
  configs: [ad3_cheetah_nbv_as, ad3_walker_walk_nbv_as]
  rows:
    AD3: [[642], [532]]
ad3_incremental:  # AD3, the other rows of Table 4
  protocol: {steps: 500_000}
  env_steps: 500_000
  configs: [ad3_cheetah_nbv_as, ad3_walker_walk_nbv_as]
  rows:
    AD3 video first: [[538], [748]]
    AD3 twin first: [[534], [771]]
ad3_distractor_actions:  # AD3, Figure 3
  protocol: *ad3
  configs: [ad3_cheetah_as, ad3_walker_as]
  rows:
    AD3: []
    AD3 with true actions: []
    AD3 with agent actions: []
    AD3 without codes: []
scma_video_hard:  # SCMA, Tables 1 and 3
  protocol: &scma_video {steps: 400_000, pretrained_steps: 1_000_000, seeds: 3, episodes: 1}
  configs: [scma_ball_in_cup_catch_video_hard, scma_cartpole_swingup_video_hard, scma_finger_spin_video_hard, scma_walker_stand_video_hard, scma_walker_walk_video_hard]
  rows:
    SCMA: [[809, 114], [773, 51], [948, 5], [953, 4], [722, 89]]
    SCMA without reward: [[215], [145], [769], [328], [129]]
    MoVie: [[41, 20], [83, 2], [2, 0], [127, 23], [39, 13]]
    PAD: [[130, 47], [123, 21], [96, 11], [336, 22], [108, 33]]
    SVEA: [[498, 147], [401, 38], [307, 24], [747, 43], [385, 63]]
    Dr. G: [[635, 26], [545, 23], [], [], [782, 37]]
    SGQN: [[782, 57], [544, 43], [822, 24], [851, 24], [739, 21]]
    TIA as SCMA ran it: [[329, 466], [98, 22], [146, 93], [117, 9], [84, 55]]
    TPC: [[220, 207], [219, 19], [315, 40], [840, 98], [402, 57]]
    DreamerPro: [[378, 231], [365, 48], [427, 299], [941, 14], [617, 159]]
scma_moving_view:  # SCMA, Tables 1 and 3
  protocol: &scma {steps: 100_000, pretrained_steps: 1_000_000, seeds: 3, episodes: 1}
  configs: [scma_ball_in_cup_catch_moving_view, scma_cartpole_swingup_moving_view, scma_finger_spin_moving_view, scma_walker_stand_moving_view, scma_walker_walk_moving_view]
  rows:
    SCMA: [[745, 121], [708, 76], [952, 10], [977, 16], [922, 55]]
    SCMA without reward: [[616], [188], [46], [929], [478]]
    MoVie: [[951, 10], [167, 25], [896, 21], [712, 11], [810, 7]]
    PAD: [[750, 32], [561, 86], [603, 28], [955, 15], [645, 21]]
    SGQN: [[857, 64], [788, 65], [702, 56], [961, 2], [769, 36]]
scma_color_hard:  # SCMA, Tables 1 and 3
  protocol: *scma
  configs: [scma_ball_in_cup_catch_color_hard, scma_cartpole_swingup_color_hard, scma_finger_spin_color_hard, scma_walker_stand_color_hard, scma_walker_walk_color_hard]
  rows:
    SCMA: [[817, 64], [809, 15], [965, 2], [984, 11], [954, 7]]
    SCMA without reward: [[881], [158], [814], [745], [634]]
    MoVie: [[67, 41], [102, 14], [652, 10], [121, 14], [38, 3]]
    PAD: [[563, 50], [630, 63], [803, 72], [797, 46], [468, 74]]
    SGQN: [[881, 61], [773, 80], [847, 80], [867, 81], [828, 84]]
    SVEA: [[961, 7], [837, 23], [977, 5], [942, 26], [760, 145]]
scma_occlusion:  # SCMA, Tables 1 and 3
  protocol: *scma
  configs: [scma_ball_in_cup_catch_occlusion, scma_cartpole_swingup_occlusion, scma_finger_spin_occlusion, scma_walker_stand_occlusion, scma_walker_walk_occlusion]
  rows:
    SCMA: [[899, 41], [779, 10], [920, 1], [976, 17], [902, 51]]
    SCMA without reward: [[748], [97], [268], [297], [149]]
    MoVie: [[33, 18], [120, 32], [1, 0], [124, 21], [52, 15]]
    PAD: [[145, 6], [142, 9], [15, 9], [305, 16], [94, 24]]
    SGQN: [[642, 74], [127, 18], [117, 22], [376, 87], [118, 34]]
scma_robosuite:  # SCMA, Table 1e
  protocol: {steps: 500_000, pretrained_steps: 500_000, seeds: 3, episodes: 100}
  configs: [scma_robosuite_door_eval_easy, scma_robosuite_door_eval_extreme, scma_robosuite_lift_eval_easy, scma_robosuite_lift_eval_extreme, scma_robosuite_two_arm_peg_in_hole_eval_easy, scma_robosuite_two_arm_peg_in_hole_eval_extreme]
  rows:
    SCMA: [[416, 26], [380, 30], [19, 5], [15, 9], [340, 27], [227, 24]]
    SGQN: [[391, 95], [160, 122], [31, 17], [7, 7], [349, 23], [257, 31]]
    SRM: [[337, 110], [31, 18], [69, 32], [0, 0], [419, 45], [161, 27]]
    SVEA: [[268, 136], [62, 56], [43, 18], [8, 5], [414, 58], [155, 18]]
    CURL: [[6, 5], [2, 1], [0, 0], [0, 0], [150, 20], [147, 15]]
scma_ablations:  # SCMA, Figure 15
  protocol: *scma_video
  configs: [scma_ball_in_cup_catch_video_hard, scma_cartpole_swingup_video_hard, scma_finger_spin_video_hard, scma_walker_stand_video_hard, scma_walker_walk_video_hard]
  rows:
    SCMA: []
    SCMA without reward: []
    SCMA without self-consistency: []
    SCMA without noisy loss: []
    SCMA+ without world model: []
scma_transfer:  # SCMA, Table 4
  protocol: *scma_video
  transfers: true
  configs: [scma_walker_stand_video_hard, scma_walker_walk_video_hard]
  rows:
    SCMA: []
    SCMA from the other task: [[956, 18], [652, 76]]
clean:  # The score files of Dreamer (at 105,000 steps) and DreamerV3. The preset v3 is the agent of 2023.
  protocol: {steps: 100_000}
  env_steps: 100_000
  configs: [dreamer_cartpole_swingup, dreamer_walker_walk, dreamer_cheetah_run]
  rows:
    Dreamer: [[139], [137], [128]]
    DreamerV3: [[217], [519], [327]]
    DreamerV3 of 2024: [[614], [639], [337]]
