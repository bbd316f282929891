executable('allreduce', 'allreduce.c', dependencies: kvlane_dep)
