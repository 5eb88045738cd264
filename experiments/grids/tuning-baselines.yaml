description: Three or more trials for each of the other methods, on the rows of tuning.yaml. A preset takes its method's rate
model: google-t5/t5-small
task_names: false
dev: true
streams: [../streams/tuning.yaml]
settings: {train_size: 1000, test_size: 300, max_length: 128}
score_when: end
methods:
  - {label: ewc lr=0.0003 penalty=400, method: ewc, settings: {lr: 0.0003}, options: {fisher_rows: 100, penalty: 400}}
  - {label: ewc lr=0.0003 penalty=20000, method: ewc, settings: {lr: 0.0003}, options: {fisher_rows: 100, penalty: 20000}}
  - {label: ewc lr=0.0003 penalty=1000000, method: ewc, settings: {lr: 0.0003}, options: {fisher_rows: 100, penalty: 1000000}}
  - {method: l2p, settings: &prompt {lr: 0.46, lr_scale: [0.3, 1, 3, 9, 27]}}
  - {method: prog-prompt, settings: *prompt}
  - {method: sapt, settings: &lora {lr: [0.001, 0.003, 0.008]}}
  - {label: mtl-lora, method: mtl, settings: *lora, options: {weights: lora}}
  - {method: inc-lora, settings: {lr: [0.0003, 0.001, 0.003]}}
  - {method: mtl, settings: {lr: [0.0001, 0.0003, 0.001]}}
  - {method: per-task, settings: {lr: [0.0001, 0.0003, 0.001, 0.003]}}
  - {method: lwf, settings: {lr: 0.0003}}
  - {method: seq-ft, settings: {lr: [0.00003, 0.0001, 0.0003]}}
