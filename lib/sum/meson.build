sum_sources = []
sum_variants = []
