description: The papers' main table, on all six orders, under one published recipe
recipe: cp-rank
streams: [standard-1, standard-2, standard-3, long-4, long-5, long-6]
score_when: end
methods: [seq-lora, o-lora, sparta, cp-rank]
