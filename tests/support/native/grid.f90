! Reads x and mask from standard input, and writes the model's outputs in each layout.
program grid_host
  use local
  implicit none
  type(local_t) :: net
  real(4), allocatable :: x(:, :, :, :), mask(:, :), fine(:, :, :, :), coarse(:, :, :, :)
  real(8), allocatable :: wide(:, :, :, :), turned(:, :, :, :), small(:, :, :, :)
  integer :: n(4), f(4), c(4), stat
  character(len=300) :: message

  read (*, *) n
  allocate (x(n(1), n(2), n(3), n(4)), mask(n(1), n(2)))
  read (*, *) x, mask
  call net%open()
  call net%shapes(shape(x), f, c)
  allocate (fine(f(1), f(2), f(3), f(4)), coarse(c(1), c(2), c(3), c(4)))
  call net%predict(x, mask, 0.5, fine, coarse)
  write (*, *) fine, coarse

  ! Python's order, in double precision, within an array that has a halo.
  allocate (wide(n(4), n(3), 0:n(2) + 1, 0:n(1) + 1))
  wide = 1d30
  wide(:, :, 1:n(2), 1:n(1)) = reshape(x, n(4:1:-1), order=[4, 3, 2, 1])
  call net%shapes(n(4:1:-1), f, c, points_first=.true.)
  allocate (turned(f(1), f(2), f(3), f(4)), small(c(1), c(2), c(3), c(4)))
  call net%predict(wide(:, :, 1:n(2), 1:n(1)), dble(transpose(mask)), 0.5d0, turned, small, points_first=.true.)
  write (*, *) reshape(turned, f(4:1:-1), order=[4, 3, 2, 1]), reshape(small, c(4:1:-1), order=[4, 3, 2, 1])

  call net%predict(x, mask, 0.5, fine, coarse(2:, :, :, :), stat, message)
  if (stat /= local_error_shape .or. index(message, "'coarse' with the shape") == 0) error stop 1
  if (any(fine == fine)) error stop 2
  call net%shapes([1, 9, 2, 1], f, c, stat, message)
  if (stat /= local_error_shape .or. index(message, "cannot take 1 for n3") == 0 .or. any(f /= 0)) error stop 3
  call net%shapes([9, 9, 3, 1], f, c, stat, message)
  if (stat /= local_error_shape .or. index(message, "must have the size 2, not 3") == 0) error stop 4
  call net%close()
end program
