/* The token file and the rendezvous file, as editors and people leave them. */
#include "unit.h"

#include <sys/stat.h>
#include <unistd.h>

#include "cluster/rendezvous.h"
#include "net/auth.h"

static char path[32];
static struct options options;

static int set_up(void **state)
{
	(void)state;
	snprintf(path, sizeof(path), "/tmp/kvlane-test.XXXXXX");
	return close(mkstemp(path));
}

static int tear_down(void **state)
{
	(void)state;
	remove(path);
	return 0;
}

static void save(const char *bytes, size_t count)
{
	FILE *file = fopen(path, "w");

	assert_int_equal(fwrite(bytes, 1, count, file), count);
	fclose(file);
}

/* With NULL, these read the file as it is. */
static int read_token(const char *text)
{
	static const struct logger quiet = {LOG_OFF, ""};

	if (text)
		save(text, strlen(text));
	options = (struct options){.auth = true};
	kvi_text_copy(options.token_file, sizeof(options.token_file), path);
	return kvi_token_load(&options, &quiet);
}

static int read_rendezvous(const char *text)
{
	if (text)
		save(text, strlen(text));
	options = (struct options){.auth = true};
	kvi_text_copy(options.rendezvous, sizeof(options.rendezvous), path);
	return kvi_rendezvous_read(&options);
}

TEST(a_token_is_the_same_however_its_line_ends)
{
	const char *const *texts =
		STRINGS("s3 cret", "s3 cret\n", "\xef\xbb\xbfs3 cret\r\n", "\n s3 cret\t\n\n");

	for (; *texts; texts++) {
		assert_int_equal(read_token(*texts), 0);
		assert_string_equal(options.token, "s3 cret");
	}
}

TEST(a_token_file_that_is_not_one_line_of_text_is_named)
{
	char long_line[TOKEN_MAX + 1] = "";

	memset(long_line, 'x', TOKEN_MAX);
	for (const char *const *text = STRINGS("", " \n", "one\ntwo\n", long_line); *text; text++)
		assert_refused(read_token(*text), -EINVAL, path, "one line");
	save("\xff\xfes\0", 4);
	assert_refused(read_token(NULL), -EINVAL, path, "UTF-8");
	unlink(path);
	assert_refused(read_token(NULL), -ENOENT, "token file", path);
	assert_int_equal(mkfifo(path, 0600), 0);
	assert_refused(read_token(NULL), -EINVAL, path);
}

TEST(a_rendezvous_file_is_the_same_however_its_lines_end)
{
	const char *const *texts =
		STRINGS("[::1]:9000\nsecret", "\xef\xbb\xbf[::1]:9000\r\nsecret\r\n",
			"[::1]:9000\rsecret\r", "\n [::1]:9000 \n\nsecret\n\n");

	for (; *texts; texts++) {
		assert_int_equal(read_rendezvous(*texts), 0);
		assert_string_equal(options.scheduler.host, "::1");
		assert_int_equal(options.scheduler.port, 9000);
		assert_string_equal(options.token, "secret");
	}
}

TEST(a_bad_rendezvous_file_is_named)
{
	const char *const *texts =
		STRINGS("head\nsecret\n", "secret\nhead:1\n", "head:1\n", "head:1\nsecret\nmore\n");

	for (; *texts; texts++)
		assert_refused(read_rendezvous(*texts), -EINVAL, path, "HOST:PORT");
	assert_int_equal(chmod(path, 0640), 0);
	assert_refused(read_rendezvous("head:1\nsecret\n"), -EINVAL, path, "0600");
}

TEST(a_rendezvous_file_replaces_only_an_older_or_an_empty_one)
{
	struct address_list addresses;
	struct stat file;

	assert_int_equal(kvi_address_resolve("127.0.0.1", 7, &addresses), 0);
	assert_int_equal(read_rendezvous("old:1\nsecret\n"), 0);
	assert_int_equal(kvi_rendezvous_write(&options, addresses.items), 0);
	assert_int_equal(read_rendezvous(NULL), 0);
	assert_int_equal(options.scheduler.port, 7);
	assert_string_equal(options.token, "secret");

	assert_refused(read_rendezvous(""), -ENOENT, path); /* as mktemp leaves it */
	assert_int_equal(kvi_rendezvous_write(&options, addresses.items), 0);

	save("results\n", 8);
	assert_refused(kvi_rendezvous_write(&options, addresses.items), -EINVAL, path);
	unlink(path);
	assert_int_equal(mkfifo(path, 0600), 0);
	assert_refused(kvi_rendezvous_write(&options, addresses.items), -EINVAL, path);
	assert_int_equal(stat(path, &file), 0);
	assert_true(S_ISFIFO(file.st_mode));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(a_token_is_the_same_however_its_line_ends, set_up,
						tear_down),
		cmocka_unit_test_setup_teardown(a_token_file_that_is_not_one_line_of_text_is_named,
						set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_rendezvous_file_is_the_same_however_its_lines_end,
						set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_bad_rendezvous_file_is_named, set_up, tear_down),
		cmocka_unit_test_setup_teardown(
			a_rendezvous_file_replaces_only_an_older_or_an_empty_one, set_up,
			tear_down),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
