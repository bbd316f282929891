/* What needs no job: SArray, Range and the macros. */
#include "scenario.h"

using Ints = ps::SArray<int>;

static bool Holds(const Ints &array, const std::vector<int> &values)
{
	return std::vector<int>(array.begin(), array.end()) == values;
}

SCENARIO(arrays_are_built)
{
	std::vector<int> values = {1, 2, 3};
	auto shared = std::make_shared<std::vector<int>>(values);
	const Ints copied(values), borrowed(values.data(), 3), sharing(shared);
	const ps::SArray<char> bytes(copied);
	int deleted = 0;
	Ints other;

	CHECK(other.empty() && !other.data() && !other.capacity());
	CHECK(Holds(Ints(2), {0, 0}) && Holds(Ints(2, 7), {7, 7}) && Holds({4, 5}, {4, 5}));
	CHECK(Holds(Ints(new int[1]{9}, 1, true), {9}));
	CHECK(Holds(copied, values) && copied.data() != values.data());
	CHECK(borrowed.data() == values.data() && sharing.data() == shared->data());
	shared.reset();
	CHECK(Holds(sharing, values));
	CHECK(bytes.size() == 12 && bytes.data() == reinterpret_cast<char *>(copied.data()));
	other = bytes;
	CHECK(other.data() == copied.data() && other.size() == 3 && other.ptr().use_count() == 3);
	CHECK_THROWS("12 bytes are no whole number of 8", ps::SArray<double> wrong(bytes));

	other.reset(values.data(), 2, [&](int *) { deleted++; });

	Ints last = other.segment(1, 2);

	other.clear();
	CHECK(other.empty() && Holds(last, {2}) && !deleted);
	last = Ints();
	CHECK_EQ(deleted, 1);
}

SCENARIO(arrays_change)
{
	Ints array = {1, 2, 3, 4};
	Ints alias = array, front = array.segment(0, 2);
	const std::vector<int> values = {6, 7};

	alias[0] = 5;
	front.push_back(9); /* moves, and leaves the third value alone */
	CHECK(Holds(array, {5, 2, 3, 4}) && Holds(front, {5, 2, 9}));
	array.pop_back();
	CHECK(array.front() == 5 && array.back() == 3 && array.capacity() == 4);
	array.append(array);
	array.resize(7, 8);
	CHECK(Holds(array, {5, 2, 3, 5, 2, 3, 8}));
	array.reserve(100);
	CHECK(array.size() == 7 && array.capacity() == 100 && array[6] == 8);
	array.resize(1);
	array.push_back(array[0]);
	CHECK(Holds(array, {5, 5}));
	array.CopyFrom(values.data(), 1);
	CHECK(Holds(array, {6}));
	array.CopyFrom(values.begin(), values.end());
	CHECK(Holds(array, values));
	array.CopyFrom(alias);
	CHECK(Holds(array, {5, 2, 3, 4}) && array.data() != alias.data());
	array = {1, 3, 5, 7};

	const ps::Range found = FindRange(array, 2, 7);

	CHECK(found.begin() == 1 && found.end() == 3 && found.size() == 2);
	CHECK(!FindRange(array, 8, 9).size() && !FindRange(Ints(), 0, 9).size());
	CHECK_THROWS("segment(3, 5) of 4", array.segment(3, 5));
	CHECK_THROWS("empty", Ints().front());
	CHECK_THROWS("empty", Ints().back());
}

static int NeverReturns()
{
	LOG(FATAL) << "fatal " << 1;
}

/* The script reads what this logs. */
SCENARIO(macros)
{
	int evaluated = 0;
	const std::string text = "text";
	const auto *pointer = CHECK_NOTNULL(&text);

	CHECK_EQ(++evaluated, 1) << ++evaluated;
	CHECK_NE(evaluated, 2);
	CHECK_LT(evaluated, 2);
	CHECK_LE(evaluated, 1);
	CHECK_GT(evaluated, 0);
	CHECK_GE(evaluated, 1);
	CHECK_EQ(CHECK_NOTNULL(pointer)->size(), 4U);
	CHECK_THROWS("Check failed: !evaluated why 7", CHECK(!evaluated) << "why " << 7);
	CHECK_THROWS("evaluated == 2", CHECK_EQ(evaluated, 2));
	CHECK_THROWS("evaluated != 1", CHECK_NE(evaluated, 1));
	CHECK_THROWS("evaluated < 1", CHECK_LT(evaluated, 1));
	CHECK_THROWS("evaluated <= 0", CHECK_LE(evaluated, 0));
	CHECK_THROWS("evaluated > 1", CHECK_GT(evaluated, 1));
	CHECK_THROWS("evaluated >= 2", CHECK_GE(evaluated, 2));
	pointer = nullptr;
	CHECK_THROWS("pointer is null", CHECK_NOTNULL(pointer));
	CHECK_THROWS("fatal 1", NeverReturns());
	LOG(INFO) << "one " << Ints({1, 2});
	LOG(WARNING) << "two";
	LOG(ERROR) << "three";
	LL << "four";
	PS_VLOG(1) << "verbose " << ps::Postoffice::Get()->verbose();
	PS_VLOG(2) << "too verbose";
	LG << "five";
	LOG_IF(WARNING, evaluated == 1) << "six";
	LOG_IF(FATAL, evaluated == 2) << "never";
	CHECK_THROWS("if so", LOG_IF(FATAL, evaluated == 1) << "if so");
	VLOG(3) << "seven";
#ifndef NDEBUG
	DCHECK_EQ(evaluated, 1);
	CHECK_THROWS("evaluated > 1 why", DCHECK_GT(evaluated, 1) << "why");
	CHECK_THROWS("debug", DLOG(FATAL) << "debug");
#endif
}
