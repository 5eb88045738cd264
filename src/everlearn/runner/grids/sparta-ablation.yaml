description: SPARTA's parts, added one at a time (E1 to E8 of its Table 4)
recipe: sparta
streams: [standard-1]
methods:
  - {label: E1 seq-lora, method: seq-lora}
  - {label: E2 high, method: sparta, options: {low_rank: 0, restore: 0, router: none, orthogonality: 0}}
  - {label: E3 low, method: sparta, options: {high_rank: 0, restore: 0, router: none, orthogonality: 0}}
  - {label: E4 both, method: sparta, options: {restore: 0, router: none, orthogonality: 0}}
  - {label: E5 +restoration, method: sparta, options: {router: none, orthogonality: 0}}
  - {label: E6 +weight, method: sparta, options: {router: constant, orthogonality: 0}}
  - {label: E7 +attention, method: sparta, options: {router: attention, orthogonality: 0}}
  - {label: E8 +orthogonality, method: sparta}
