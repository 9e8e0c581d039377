! Rows that lie along two and three axes, with and without gaps, against the same rows in one list.
program fields
  use learner
  implicit none
  integer, parameter :: ni = 37, nj = 9, nk = 3
  type(learner_t) :: net, twin
  real(4) :: x(5, 0:ni + 1, 0:nj + 1, nk), y(4, 0:ni + 1, 0:nj + 1, nk), listed(5, ni*nj*nk), wanted(4, ni*nj*nk)
  real(4) :: packed(4, ni, nj, nk), plain(4, ni, nj)
  real(8) :: xt(0:ni + 1, 0:nj + 1, 5), yt(ni, nj, 4), losses(learner_loss_count), other(learner_loss_count)
  integer :: stat
  character(len=300) :: message

  call random_number(x)
  call net%open()
  call twin%open()
  listed = reshape(x(:, 1:ni, 1:nj, :), shape(listed))
  call net%predict(listed, wanted)

  call net%predict(reshape(listed, [5, ni, nj, nk]), packed)
  if (any(reshape(packed, shape(wanted)) /= wanted)) error stop 1
  y = 7
  call net%predict(x(:, 1:ni, 1:nj, :), y(:, 1:ni, 1:nj, :))
  if (any(y(:, 1:ni, 1:nj, :) /= packed) .or. any(y(:, 0, :, :) /= 7) .or. any(y(:, :, nj + 1, :) /= 7)) error stop 2
  call net%predict(x(:, ni:1:-1, 1:nj:2, 2), plain(:, :, :5))
  if (any(plain(:, :, :5) /= packed(:, ni:1:-1, ::2, 2))) error stop 3
  call net%predict(x(:, 3:3, 1:nj, 1), plain(:, :1, :))
  if (any(plain(:, 1, :) /= packed(:, 3, :, 1))) error stop 4
  call net%predict(x(:, 1:0, 1:nj, 1), plain(:, :0, :), stat)
  if (stat /= 0) error stop 5

  xt = reshape(x(:, :, :, 1), shape(xt), order=[3, 1, 2])
  call net%predict(xt(1:ni, 1:nj, :), yt, points_first=.true.)
  if (any(reshape(packed(:, :, :, 1), shape(yt), order=[3, 1, 2]) /= real(yt, 4))) error stop 6

  call net%predict(x(:, 1:ni, 1:nj, 1), plain(:, :, 2:), stat, message)
  if (stat /= learner_error_shape .or. index(message, "(4, 37, 9), not (4, 37, 8)") == 0) error stop 7
  call net%predict(xt, yt, stat, message)
  if (stat /= learner_error_shape .or. index(message, "pass points_first") == 0) error stop 8

  call net%step(x(:, 1:ni, 1:nj, :), y(:, 2:ni + 1, 1:nj, :), losses)
  call twin%step(listed, reshape(y(:, 2:ni + 1, 1:nj, :), shape(wanted)), other)
  if (any(losses /= other)) error stop 9

  ! An output that overlaps its input, a line further on.
  call net%predict(listed, wanted)
  call net%predict(x(:, 1:ni, 1:nj, :), x(:4, 1:ni, 2:nj + 1, :))
  if (any(reshape(x(:4, 1:ni, 2:nj + 1, :), shape(wanted)) /= wanted)) error stop 10
  call net%close()
  call twin%close()
  print *, "passed"
end program
