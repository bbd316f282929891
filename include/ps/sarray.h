/* SPDX-License-Identifier: Apache-2.0 */
#pragma once

#include <initializer_list>
#include <iterator>

#include "range.h"

namespace ps
{

/*
 * An array of plain values whose copies and segments share its memory, which lives as long as any
 * of them. One that outgrows its capacity moves, and shares no more.
 */
template <typename V>
class SArray
{
public:
	SArray() = default;

	/* With no move operations, an array that was moved from stays whole. */
	SArray(const SArray &) = default;
	SArray &operator=(const SArray &) = default;

	explicit SArray(size_t size, V fill = V())
	{
		resize(size, fill);
	}

	/* No copy. With `owns`, the memory is from new[], and the last sharer deletes it. */
	SArray(V *data, size_t size, bool owns = false)
	{
		if (owns)
			reset(data, size, std::default_delete<V[]>());
		else
			reset(data, size, [](V *) {});
	}

	explicit SArray(const std::vector<V> &values)
	{
		CopyFrom(values.begin(), values.end());
	}

	/* No copy: keeps the vector alive. */
	explicit SArray(const std::shared_ptr<std::vector<V>> &values)
	    : data_(values, values->data()), size_(values->size()), capacity_(size_)
	{
	}

	template <typename W>
	SArray(const std::initializer_list<W> &values)
	{
		CopyFrom(values.begin(), values.end());
	}

	/* No copy: the same bytes, as another type. */
	template <typename W>
	explicit SArray(const SArray<W> &other)
	    : data_(other.ptr(), reinterpret_cast<V *>(other.data())),
	      size_(other.size() * sizeof(W) / sizeof(V)), capacity_(size_)
	{
		if (size_ * sizeof(V) != other.size() * sizeof(W))
			kvlane_ps::Throw("SArray: ", other.size() * sizeof(W),
					 " bytes are no whole number of ", sizeof(V),
					 "-byte values");
	}

	template <typename W>
	SArray &operator=(const SArray<W> &other)
	{
		return *this = SArray(other);
	}

	template <typename W>
	SArray &operator=(const std::initializer_list<W> &values)
	{
		CopyFrom(values.begin(), values.end());
		return *this;
	}

	/* These write over the array's own memory if it has room. */
	template <typename Iterator>
	void CopyFrom(const Iterator &first, const Iterator &last)
	{
		const size_t count = static_cast<size_t>(std::distance(first, last));
		const std::shared_ptr<V> may_hold_the_source = data_;

		size_ = 0;
		reserve(count);
		std::copy(first, last, data());
		size_ = count;
	}

	void CopyFrom(const V *values, size_t count)
	{
		CopyFrom(values, values + count);
	}

	void CopyFrom(const SArray &other)
	{
		CopyFrom(other.begin(), other.end());
	}

	template <typename Deleter>
	void reset(V *data, size_t size, Deleter deleter)
	{
		data_.reset(data, deleter);
		size_ = capacity_ = size;
	}

	void reserve(size_t capacity)
	{
		if (capacity <= capacity_)
			return;

		std::shared_ptr<V> larger(new V[capacity], std::default_delete<V[]>());

		std::copy(begin(), end(), larger.get());
		data_ = larger;
		capacity_ = capacity;
	}

	void resize(size_t size, V fill = V())
	{
		reserve(size);
		if (size > size_)
			std::fill(end(), data() + size, fill);
		size_ = size;
	}

	/* Lets go of the memory; other sharers keep it. */
	void clear()
	{
		*this = SArray();
	}

	void push_back(V value)
	{
		make_room(1);
		data()[size_++] = value;
	}

	void pop_back()
	{
		size_ -= !empty();
	}

	void append(const SArray &other)
	{
		make_room(other.size());
		std::copy(other.begin(), other.end(), end());
		size_ += other.size();
	}

	/* No copy. */
	SArray segment(size_t begin, size_t end) const
	{
		SArray part;

		if (begin > end || end > size_)
			kvlane_ps::Throw("SArray: segment(", begin, ", ", end, ") of ", size_,
					 " values");
		part.data_ = std::shared_ptr<V>(data_, data() + begin);
		part.size_ = part.capacity_ = end - begin;
		return part;
	}

	V *data() const
	{
		return data_.get();
	}

	size_t size() const
	{
		return size_;
	}

	size_t capacity() const
	{
		return capacity_;
	}

	bool empty() const
	{
		return size_ == 0;
	}

	V *begin() const
	{
		return data();
	}

	V *end() const
	{
		return data() + size_;
	}

	V &operator[](size_t index) const
	{
		return data()[index];
	}

	V &front() const
	{
		if (empty())
			kvlane_ps::Throw("SArray: front() of an empty array");
		return *begin();
	}

	V &back() const
	{
		if (empty())
			kvlane_ps::Throw("SArray: back() of an empty array");
		return end()[-1];
	}

	std::shared_ptr<V> &ptr()
	{
		return data_;
	}

	const std::shared_ptr<V> &ptr() const
	{
		return data_;
	}

private:
	void make_room(size_t more)
	{
		if (size_ + more > capacity_)
			reserve(std::max(size_ + more, 2 * capacity_));
	}

	std::shared_ptr<V> data_;
	size_t size_ = 0, capacity_ = 0;
};

/* The positions in a sorted array of the values from `low` up to, and not including, `high`. */
template <typename V>
Range FindRange(const SArray<V> &array, typename std::common_type<V>::type low,
		typename std::common_type<V>::type high)
{
	V *first = std::lower_bound(array.begin(), array.end(), low);
	V *last = std::lower_bound(first, array.end(), high);

	return Range(static_cast<uint64_t>(first - array.begin()),
		     static_cast<uint64_t>(last - array.begin()));
}

/* The size, and the first ten values. */
template <typename V>
std::ostream &operator<<(std::ostream &stream, const SArray<V> &array)
{
	const size_t shown = std::min<size_t>(array.size(), 10);

	stream << '[' << array.size() << "]:";
	for (size_t i = 0; i < shown; i++)
		stream << ' ' << array[i];
	return stream << (shown < array.size() ? " ..." : "");
}

} // namespace ps
