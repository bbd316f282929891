/* Removes what a new generation supersedes, but never the newest sound one before it. */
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
	if (list_older(committed->path, &folder, &older) > 1)
		kvi_text_copy(pruning->next, sizeof(pruning->next),
			      kvi_generation_path(folder.text, older[0].number).text);
	free(older);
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
	for (size_t i = 0; !verdict && i < count; i++)
		kvi_generation_remove(kvi_generation_path(folder.text, older[i].number).text);
	if (!verdict && pruning->damaged[0])
		kvi_generation_remove(pruning->damaged);
	pruning->first = false;
	kvi_text_copy(pruning->next, sizeof(pruning->next),
		      verdict && count ? kvi_generation_path(folder.text, older[0].number).text
				       : "");
	free(older);
}
