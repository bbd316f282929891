#include "input.h"

#include <fcntl.h>

/* Every key goes to the other terminal, ^C too. Output is left cooked, for the others' lines. */
static void make_raw(struct input *input)
{
	if (tcgetattr(STDIN_FILENO, &input->modes))
		return;
	struct termios raw = input->modes;

	cfmakeraw(&raw);
	raw.c_oflag = input->modes.c_oflag;
	input->raw = !tcsetattr(STDIN_FILENO, TCSANOW, &raw);
}

int input_open(struct input *input, const struct job *job)
{
	*input = (struct input){0};
	if (!job->lends_terminal && site_is_local(job->reader->site))
		return SPAWN_AGENTS_INPUT;

	input->site = job->reader->site;
	/* A pager may take the keys that poll saw, and O_NONBLOCK on stdin would be the shell's
	 * too. */
	if (isatty(STDIN_FILENO))
		input->fd = open("/proc/self/fd/0", O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	if (input->fd < 0)
		input->fd = STDIN_FILENO;
	if (!job->lends_terminal)
		return SPAWN_SENT_INPUT;
	make_raw(input);
	return SPAWN_TERMINAL;
}

int input_fd(const struct input *input)
{
	return input->site && !input->unanswered && !input->resting ? input->fd : -1;
}

void input_send(struct input *input)
{
	char bytes[64 * KiB];
	ssize_t length = read(input->fd, bytes, sizeof(bytes));

	if (length < 0 && (errno == EAGAIN || errno == EINTR))
		return;
	if (length < 0 && errno == EIO && isatty(input->fd)) {
		input->resting = true;
		return;
	}
	conduit_send(&input->site->conduit,
		     PACKET(ORDER_INPUT, 0, 0, length > 0 ? length : 0, bytes));
	input->unanswered = true;
	if (length <= 0)
		input_close(input);
}

void input_close(struct input *input)
{
	if (input->raw)
		tcsetattr(STDIN_FILENO, TCSANOW, &input->modes);
	if (input->fd != STDIN_FILENO)
		close(input->fd);
	*input = (struct input){0};
}
