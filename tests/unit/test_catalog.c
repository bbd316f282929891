/* A catalog under random additions and removals, against a sorted array of all possible names. */
#include "unit.h"

#include "store/catalog.h"

/* Every name of up to six of these, one of which is negative as a char. */
static const char letters[] = "ab/\xc3";
enum { LETTERS = 4, LONGEST = 6, NAMES = 5460, STEPS = 30000 };

static struct name {
	char text[LONGEST + 1];
	bool is_there;
} names[NAMES];
static size_t forgotten;

static int compare_names(const void *a, const void *b)
{
	return memcmp(a, b, LONGEST);
}

static void make_names(void)
{
	memset(names, 0, sizeof(names));
	for (size_t i = 0; i < NAMES; i++)
		for (size_t rest = i + 1, at = 0; rest; rest = (rest - 1) / LETTERS)
			names[i].text[at++] = letters[(rest - 1) % LETTERS];
	qsort(names, NAMES, sizeof(*names), compare_names);
}

static void check_next(const struct catalog *catalog, const char *prefix, const struct name *after)
{
	const struct catalog_entry *next =
		kvi_catalog_next(catalog, prefix, after ? after->text : "");
	const struct name *name = after ? after + 1 : names;

	while (name < names + NAMES &&
	       (!name->is_there || strncmp(name->text, prefix, strlen(prefix)) != 0))
		name++;
	assert_string_equal(next ? next->name : "", name < names + NAMES ? name->text : "");
}

static void forget(struct blob *blob)
{
	assert_true(((struct name *)blob)->is_there);
	forgotten++;
}

/* It mostly grows, then mostly shrinks, and grows again. */
static void run_steps(uint64_t seed, uint64_t hash_mask)
{
	struct catalog catalog;
	size_t count = 0;

	make_names();
	kvi_catalog_init(&catalog);
	for (int step = 0; step < STEPS; step++) {
		struct name *name = &names[random_below(&seed, NAMES)];
		uint64_t hash = (uint64_t)(name - names) * UINT64_C(0x9e3779b97f4a7c15) & hash_mask;
		struct catalog_entry *entry = kvi_catalog_find(&catalog, name->text, hash);
		bool wants = (step * 3 / STEPS != 1) == (random_below(&seed, 8) > 0);

		assert_ptr_equal(entry ? entry->newest : NULL, name->is_there ? name : NULL);
		if (wants && !entry)
			kvi_catalog_add(&catalog, name->text, hash)->newest = (struct blob *)name;
		else if (!wants && entry)
			kvi_catalog_remove(&catalog, entry);
		count += (size_t)wants - name->is_there;
		name->is_there = wants;
		assert_int_equal(catalog.count, count);
		if (step % 8)
			continue;

		char prefix[LONGEST + 1] = "";

		memcpy(prefix, name->text, random_below(&seed, LONGEST + 1));
		check_next(&catalog, prefix, NULL);
		check_next(&catalog, prefix, name);
		check_next(&catalog, prefix, &names[random_below(&seed, NAMES)]);
	}
	forgotten = 0;
	kvi_catalog_destroy(&catalog, forget);
	assert_int_equal(forgotten, count);
}

TEST(names_are_found_and_listed_in_order_as_the_table_grows)
{
	for (uint64_t seed = 1; seed <= 3; seed++)
		run_steps(seed, UINT64_MAX);
}

TEST(names_with_the_same_hash_stay_apart)
{
	run_steps(4, 0x155);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(names_are_found_and_listed_in_order_as_the_table_grows),
		cmocka_unit_test(names_with_the_same_hash_stay_apart),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
