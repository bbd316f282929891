/*
 * Removes what a new generation supersedes, but never the newest sound one before it,
 * nor the newest that would outlive damage to the new one's bases.
 */
#include "checkpoint/generation.h"

/* Returns how many there are, and leaves them at the start of the list, which the caller frees. */
static size_t list_older(const char *path, struct path *folder, struct generation **list)
{
	size_t count, older = 0;
	uint64_t number;

	*list = NULL;
	if (!kvi_generation_parse(kvi_path_split(path, folder), &number) ||
	    kvi_generations_list(folder->text, list, &count))
		return 0;
	for (size_t i = 0; i < count; i++) {
		const struct generation *each = &(*list)[i];

		if (each->number < number && each->state == GENERATION_COMMITTED && !each->linked)
			(*list)[older++] = *each;
	}
	return older;
}

void kvi_pruning_begin(struct pruning *pruning, const struct draft *committed)
{
	struct generation *older;
	struct path folder;

	*pruning = (struct pruning){.first = true};
	memcpy(pruning->committed, committed->path, sizeof(pruning->committed));
	if (list_older(committed->path, &folder, &older) > 1)
		kvi_text_copy(pruning->next, sizeof(pruning->next),
			      kvi_generation_path(folder.text, older[0].number).text);
	free(older);
}

/* Removes those that the sound `next` supersedes. Returns how many are left, at the list's start.
 */
static size_t remove_superseded(const struct pruning *pruning, const char *folder,
				struct generation *older, size_t count)
{
	bool stands_alone = !kvi_generations_share_files(pruning->committed, pruning->next);
	size_t left = 0;

	for (size_t i = 0; i < count; i++) {
		struct path path = kvi_generation_path(folder, older[i].number);

		if (stands_alone || kvi_generations_share_files(pruning->committed, path.text))
			kvi_generation_remove(path.text);
		else
			older[left++] = older[i];
	}
	if (pruning->damaged[0])
		kvi_generation_remove(pruning->damaged);
	return left;
}

void kvi_pruning_advance(struct pruning *pruning, int verdict)
{
	struct generation *older;
	struct path folder;
	size_t count = list_older(pruning->next, &folder, &older);

	/* If all are damaged, the newest stays. So does one that can't be judged. */
	if (verdict == -EBADMSG && pruning->first)
		memcpy(pruning->damaged, pruning->next, sizeof(pruning->damaged));
	else if (verdict == -EBADMSG)
		kvi_generation_remove(pruning->next);
	if (!verdict)
		count = remove_superseded(pruning, folder.text, older, count);
	pruning->first = false;

	/* The last one isn't read when nothing would be removed for its sake. */
	bool goes_on = count > (verdict ? 0 : 1);

	kvi_text_copy(pruning->next, sizeof(pruning->next),
		      goes_on ? kvi_generation_path(folder.text, older[0].number).text : "");
	free(older);
}
