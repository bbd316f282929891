/* When a waiting thread polls, when it sleeps, and when it is woken. The times are made up. */
#include "unit.h"

#include "base/spin.h"
#include "worker/handoff.h"

#define START (1000 * SECOND)

static struct spin spin_after_work_at(uint64_t time)
{
	return (struct spin){.budget = 100 * MICROSECOND, .last_work = time};
}

static void polling_ends_when_the_budget_is_spent(void **state)
{
	struct spin spin = spin_after_work_at(START);

	(void)state;
	spin_note_yield(&spin, START, START + 50 * MICROSECOND);
	assert_true(spin_goes_on(&spin, START + 99 * MICROSECOND));
	assert_false(spin_goes_on(&spin, START + 100 * MICROSECOND));
	spin.budget = 0;
	assert_false(spin_goes_on(&spin, START));
}

static void beside_a_thread_that_computes_yields_take_a_twentieth_of_the_time(void **state)
{
	const uint64_t slice = 3 * MILLISECOND;
	struct spin spin = spin_after_work_at(START);
	uint64_t lost = 0;

	(void)state;
	for (uint64_t now = START; now < START + 10 * SECOND; now += 10 * MICROSECOND) {
		spin.last_work = now;
		if (!spin_goes_on(&spin, now))
			continue;
		spin_note_yield(&spin, now, now + slice);
		now += slice;
		lost += slice;
	}
	assert_in_range(lost, 10 * SECOND / 25, 10 * SECOND / 20);
}

static void polling_resumes_soon_after_the_process_was_stopped(void **state)
{
	const uint64_t continued = START + 3600 * SECOND;
	struct spin spin = spin_after_work_at(continued + SECOND);

	(void)state;
	spin_note_yield(&spin, START, continued);
	assert_true(spin_goes_on(&spin, continued + SECOND));
}

TEST(a_thread_that_is_answered_just_after_polling_in_vain_yields_while_that_helps)
{
	struct spin spin = spin_after_work_at(START);
	uint64_t now = START;

	spin.patience = NEVER;
	for (int op = 0; op < 20; op++) {
		spin_note_waking(&spin, now += op % 2 ? MILLISECOND : 210 * MICROSECOND);
		spin_note_work(&spin, now);
		assert_false(spin_yields(&spin, now));
	}
	for (int op = 0; op < SPIN_SIGNS; op++) {
		spin_note_waking(&spin, now += 210 * MICROSECOND);
		spin_note_work(&spin, now);
	}
	for (int op = 0; op < 20; op++) {
		assert_true(spin_yields(&spin, now));
		spin_note_yield(&spin, now, now + MICROSECOND);
		spin_note_work(&spin, now += MICROSECOND);
	}
	for (int vain = 0; vain <= SPIN_VAIN_YIELDS; vain++)
		spin_note_yield(&spin, now, now);
	assert_false(spin_yields(&spin, now));
}

static uint64_t leave_for(struct handoff *handoff, uint64_t now, uint64_t away)
{
	handoff_note_leaving(handoff, now);
	handoff_note_return(handoff, now + away);
	return now + away + SECOND; /* the wait may take any time */
}

TEST(the_background_thread_dozes_only_while_callers_come_straight_back)
{
	struct handoff handoff = {0};

	assert_false(handoff_can_wait(&handoff) || handoff_look(&handoff));

	uint64_t now = leave_for(&handoff, START, MICROSECOND);

	assert_true(handoff_can_wait(&handoff) && handoff_look(&handoff));
	assert_false(handoff_look(&handoff));
	now = leave_for(&handoff, now, MICROSECOND);
	handoff.is_urgent = true;
	assert_false(handoff_can_wait(&handoff));
	handoff.is_urgent = false;
	leave_for(&handoff, now, 2 * HANDOFF_PROMPT);
	assert_false(handoff_can_wait(&handoff) || handoff_look(&handoff));
}

TEST(a_caller_that_computes_between_its_ops_wakes_the_background_thread)
{
	struct handoff handoff = {0};
	uint64_t now = leave_for(&handoff, START, MICROSECOND);

	handoff_note_leaving(&handoff, now);
	handoff_note_leaving(&handoff, now + MICROSECOND);
	assert_true(handoff_can_wait(&handoff));
	handoff_note_leaving(&handoff, now + 2 * HANDOFF_PROMPT);
	assert_false(handoff_can_wait(&handoff));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(polling_ends_when_the_budget_is_spent),
		cmocka_unit_test(beside_a_thread_that_computes_yields_take_a_twentieth_of_the_time),
		cmocka_unit_test(polling_resumes_soon_after_the_process_was_stopped),
		cmocka_unit_test(
			a_thread_that_is_answered_just_after_polling_in_vain_yields_while_that_helps),
		cmocka_unit_test(the_background_thread_dozes_only_while_callers_come_straight_back),
		cmocka_unit_test(
			a_caller_that_computes_between_its_ops_wakes_the_background_thread),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
